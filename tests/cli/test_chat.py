import os
import pty
import signal

import pytest

from pyllama import Context, State
from pyllama.cli.chat_file import SavedChat, read_chat, write_chat
from pyllama.cli.chat_loop import _typed_lines
from tests.chatting import user

VERSION_1 = (
    '{"format": "pyllama-chat", "version": 1, "messages": [{"role": "user", "content": "é"}, '
    '{"role": "assistant", "content": "a\\nb"}], "first_in_context": 0}\n'
).encode()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "saved.chat"


@pytest.fixture
def chat(cli, file):
    return lambda lines, *args: cli("chat", *args, defaults=["-n", 6, "--save", file], input=lines)


@pytest.fixture
def decoded(monkeypatch):
    """The size of each batch of prompt tokens."""
    counts, generate = [], Context.generate

    def counting(context, feeds, *args):
        counts.extend(len(feed.tokens) for feed in feeds if len(feed.tokens) > 1)
        return generate(context, feeds, *args)

    monkeypatch.setattr(Context, "generate", counting)
    return counts


def test_piped_lines_are_turns(chat, file, alone):
    result = chat("\ufeffHi\n\n/exit\n", "--system", "Be brief.")
    messages = read_chat(file).messages
    assert messages[0] == {"role": "system", "content": "Be brief."}
    assert messages[1::2] == [user("Hi"), user("/exit")]
    assert result.stdout_bytes == f"{alone(messages[:2])}\n{alone(messages[:4])}\n".encode()


def test_reasoning_is_shown_apart_and_saved(chat, file, thinker):
    result = chat("Hi\n", *thinker)
    assert (result.stdout, result.stderr) == ("Yes\n", "Hm\n\n")
    reply = {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}
    assert read_chat(file).messages == [user("Hi"), reply]


def test_a_template_variable_reaches_the_template(chat, file, thinker):
    chat("Hi\n", *thinker[:2], "-n", 0, "--template-variable", "enable_thinking=False")
    assert State.from_bytes(read_chat(file).state).tokens[-2:] == list(b"k>")
    assert "NAME=VALUE" in chat("", "--template-variable", "enable_thinking").stderr


def test_only_what_is_new_is_decoded_even_after_resuming(chat, decoded):
    chat("x" * 300 + "\nb\n")
    chat("c\n")
    assert decoded[0] > 300
    assert 0 < sum(decoded[1:]) < 100


def test_a_full_context_drops_old_turns_from_view_only(chat, file, alone):
    result = chat("".join(f"message {n}\n" for n in range(12)), "-c", 200, "--system", "S")
    saved = read_chat(file)
    assert (result.exit_code, len(saved.messages)) == (0, 25)
    assert "oldest messages" in result.stderr
    seen = saved.messages[:1] + saved.messages[saved.first_in_context : -1]
    assert saved.messages[-1]["content"] == alone(seen)


def test_a_message_that_is_too_long_is_refused_alone(chat, file):
    result = chat(f"a\n{'x' * 300}\nb\n", "-c", 200)
    assert (result.exit_code, "--context-size" in result.stderr) == (1, True)
    saved = read_chat(file)
    assert (saved.messages[::2], saved.first_in_context) == ([user("a"), user("b")], 0)


def test_messages_outlive_their_state(chat, file, tiny_paths):
    chat("a\n")
    assert State.from_bytes(read_chat(file).state).tokens
    file.write_bytes(file.read_bytes()[:-9])
    assert "messages are kept" in chat("b\n").stderr
    assert "messages are kept" in chat("c\n", "--model", tiny_paths["recurrent"]).stderr
    assert read_chat(file).messages[::2] == [user("a"), user("b"), user("c")]


def test_the_first_format_is_pinned(file):
    saved = SavedChat([user("é"), {"role": "assistant", "content": "a\nb"}], 0, b"\n\xffstate")
    file.write_bytes(VERSION_1 + saved.state)
    assert read_chat(file) == saved
    write_chat(file, saved)
    assert file.read_bytes() == VERSION_1 + saved.state


@pytest.mark.parametrize(
    "content", [b"notes", b"{}", VERSION_1[:-9], VERSION_1.replace(b": 1,", b": 3,")]
)
def test_what_cannot_be_resumed_is_not_overwritten(chat, file, content):
    file.write_bytes(content)
    assert chat("a\n").exit_code == 1
    assert file.read_bytes() == content


def test_a_failed_save_leaves_the_old_file(chat, file, monkeypatch):
    def no_room(descriptor):
        raise OSError(28, "No space left on device")

    file.write_bytes(VERSION_1)
    monkeypatch.setattr(os, "fsync", no_room)
    assert "cannot save the chat" in chat("a\n").stderr
    assert [each.read_bytes() for each in file.parent.iterdir()] == [VERSION_1]


def test_a_saved_chat_is_private_and_a_link_to_it_stays_a_link(file, tmp_path):
    (link := tmp_path / "link").symlink_to(file)
    write_chat(link, SavedChat([user("a")]))
    assert (link.is_symlink(), read_chat(file).messages) == (True, [user("a")])
    assert file.stat().st_mode & 0o777 == 0o600


def test_one_ctrl_c_at_the_prompt_does_not_end_the_chat(monkeypatch):
    keys = iter([None, "a", None, "b", None, None, "c"])

    def typed(*prompt):
        if (line := next(keys)) is None:
            raise KeyboardInterrupt
        return line

    monkeypatch.setattr("builtins.input", typed)
    lines = _typed_lines()
    assert [next(lines), next(lines)] == ["a", "b"]
    with pytest.raises(KeyboardInterrupt):
        next(lines)


def test_at_a_terminal_ctrl_c_stops_only_the_answer(spawn, file):
    terminal, device = pty.openpty()
    child = spawn("chat", "-c", 60_000, stdin=device)
    os.write(terminal, b"Hi\n")
    start = child.stdout.read(20)
    child.send_signal(signal.SIGINT)
    os.write(terminal, f"/save {file}\n/exit\n".encode())
    assert (b"Stopped." in child.communicate()[1], child.returncode) == (True, 0)
    assert read_chat(file).messages[1]["content"].encode().startswith(start)
    os.close(terminal)
    os.close(device)
