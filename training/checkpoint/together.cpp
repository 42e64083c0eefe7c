#include "checkpoint/together.h"

#include <string>
#include <vector>

namespace trainer {

void on_every_rank(Team& team, const std::function<void()>& work) {
  std::string fault;
  try {
    work();
  } catch (const std::runtime_error& error) {
    fault = error.what();
  }
  const std::vector<std::string> faults = team.exchange(fault);
  if (!fault.empty()) throw SharedError(fault);
  for (size_t rank = 0; rank < faults.size(); ++rank) {
    if (!faults[rank].empty()) throw SharedError(formatted("{} (on rank {})", faults[rank], rank));
  }
}

void on_first_rank(Team& team, const std::function<void()>& work) {
  on_every_rank(team, [&] {
    if (team.placement().rank == 0) work();
  });
}

void write_folder(Team& team, const Path& destination,
                  const std::function<void(const Path& partial)>& write) {
  const Path partial = destination.string() + kPartialSuffix;
  on_first_rank(team, [&] {
    remove_all(partial);
    make_writable_folder(partial);
  });
  try {
    write(partial);
  } catch (const SharedError&) {
    // The disk may be full, so give the space back.
    on_first_rank(team, [&] {
      std::error_code ignored;
      remove_all(partial, ignored);
    });
    throw;
  }
  on_first_rank(team, [&] { publish_folder(partial, destination); });
}

}  // namespace trainer
