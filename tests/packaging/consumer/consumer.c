/* Prints the loaded library's version, if it is that of the headers. */
#include <stdio.h>
#include <stepfuse.h>

int main(void) {
  const int major = STEPFUSE_VERSION_MAJOR;
  const int minor = STEPFUSE_VERSION_MINOR;
  const int patch = STEPFUSE_VERSION_PATCH;
  if (stepfuse_version() != major * 10000 + minor * 100 + patch) return 1;
  printf("%d.%d.%d\n", major, minor, patch);
  return 0;
}
