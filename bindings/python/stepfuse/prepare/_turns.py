"""Finds a chat's replies in what its template renders.

Nothing is searched for in the chat's text. A reply is what the template adds to the prompt that
inference would give the model at that turn, so content cannot be mistaken for a header.
"""

from collections.abc import Iterator
from itertools import pairwise
from os.path import commonprefix

from stepfuse.prepare._errors import RecordError
from stepfuse.prepare._messages import Message
from stepfuse.prepare._records import Chat
from stepfuse.prepare._template import ChatTemplate

Turn = tuple[str, str]  # A prompt, and its reply up to and including the end-of-turn token.

# Below this many turns, rendering each whole prompt is the quicker way.
_LONG_CHAT = 16


class RenderedChat:
    def __init__(self, template: ChatTemplate, chat: Chat, replies: list[int]) -> None:
        self._template, self.chat, self.replies = template, chat, replies
        roles = [message.role for message in chat.messages]
        self._opening = sorted({0, roles.index("user") if "user" in roles else 0})

    def excerpt(self, previous: int, index: int) -> list[Message]:
        """The chat's opening, and its messages from one reply to another."""
        opening = [self.chat.messages[each] for each in self._opening if each < previous]
        return opening + self.chat.messages[previous : index + 1]

    def turns(self) -> Iterator[Turn]:
        """Each reply and its prompt, without the quadratic cost of rendering every prompt.

        While the template only appends, turns are rendered from short excerpts, in batches that
        double in size. A batch is accepted if it adds up to the full rendering of its last turn.
        """
        text, done, streak = "", 0, 0
        while done < len(self.replies):
            batch = self.replies[done : done + (streak if streak >= _LONG_CHAT else 1)]
            prompt, reply = self._turn(self.chat.messages[: batch[-1] + 1])
            if len(batch) == 1:
                streak = streak + 1 if prompt.startswith(text) else 0
                yield prompt, reply
            else:
                steps = self._steps([self.replies[done - 1], *batch])
                if text + "".join(map("".join, steps)) != prompt + reply or steps[-1][1] != reply:
                    streak = 0
                    continue
                streak += len(batch)
                for context, added in steps:
                    yield text + context, added
                    text += context + added
            text, done = prompt + reply, done + len(batch)

    def _steps(self, replies: list[int]) -> list[Turn]:
        """What each turn after the first adds, as far as the excerpts tell."""
        steps = [("", "")] * (len(replies) - 1)
        for step, (previous, index) in enumerate(pairwise(replies)):
            try:
                before = self._through_reply(self.excerpt(previous, previous))
                prompt, reply = self._turn(self.excerpt(previous, index))
            except RecordError:  # The template may refuse an excerpt of a valid chat.
                break
            if not prompt.startswith(before):
                break
            steps[step] = prompt[len(before) :], reply
        return steps

    def _through_reply(self, messages: list[Message]) -> str:
        whole = self._template.render(self.chat, messages)
        return whole.removesuffix(self._template.after_end_of_turn)

    def _turn(self, messages: list[Message]) -> Turn:
        *history, reply = messages
        prompt = self._template.render(self.chat, history, as_prompt=True)
        whole = self._through_reply(messages)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # Qwen3 renders only the last reply with its reasoning, so a second reply in a row changes
        # the first. The second is then rendered as if it directly followed the user's message.
        while history and history[-1].role == "assistant":
            history.pop()
        if 0 < len(history) < len(messages) - 1:
            return prompt, self._turn([*history, reply])[1]
        same = len(commonprefix([prompt, whole]))  # noqa: RUF071 (not paths)
        raise RecordError(
            f"as the chat template renders it, {reply.name} does not follow from its prompt: "
            f"the prompt has {prompt[same:][:40]!r} where the chat has {whole[same:][:40]!r}"
        )
