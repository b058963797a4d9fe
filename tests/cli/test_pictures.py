import json

import PIL.Image
import pytest

from pyllama import Image, Model, Session
from tests.pictures import picture


@pytest.fixture
def seeing(vision_paths, tmp_path):
    """Options that ask about a picture, and what a session answers to "a" about it."""
    path, projector = vision_paths["idefics3"]
    PIL.Image.fromarray(picture(1)).save(file := tmp_path / "a b.png")
    content = [Image(file), {"type": "text", "text": "a"}]
    with Session(Model(path, mmproj=projector), n_threads=1) as session:
        answer = session.chat([{"role": "user", "content": content}], max_tokens=6).result().text
    return ["-m", path, "--mmproj", projector, "-n", 6, "--image", file], answer


def test_run_asks_about_a_picture(cli, seeing):
    options, answer = seeing
    assert cli("run", *options, "a").stdout == answer
    assert "--mmproj" in cli("run", *options[-2:], "a").stderr


def test_a_saved_chat_keeps_its_picture(cli, seeing, tmp_path):
    (options, answer), saved = seeing, tmp_path / "chat"
    assert answer.strip() in cli("chat", *options, "--save", saved, input="a\n").stdout
    options[-1].unlink()
    assert cli("chat", *options[:-2], "--save", saved, input="b\n").exit_code == 0
    header = json.loads(saved.read_bytes().partition(b"\n")[0])
    assert (header["version"], len(header["messages"])) == (2, 4)
    assert header["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/")


def test_a_photo_for_a_model_that_sees_it_whole(cli, vision_paths, tmp_path):
    path, projector = vision_paths["gemma4"]
    PIL.Image.fromarray(picture(1, 800, 600)).save(photo := tmp_path / "photo.jpg")
    options = "-m", path, "--mmproj", projector, "--image", photo, "-n", 2, "a"
    assert cli("run", *options).exit_code == 0
    assert cli("run", *options, "--max-image-tokens", 1120).exit_code == 0
    assert "--context-size" in cli("run", *options, "-c", 256).stderr
    assert cli("run", *options, "-c", 400, "--max-image-tokens", 300).exit_code == 0


def test_a_saved_chat_goes_on_with_smaller_pictures(cli, vision_paths, tmp_path):
    path, projector = vision_paths["gemma4"]
    PIL.Image.fromarray(picture(1, 800, 600)).save(photo := tmp_path / "photo.jpg")
    options = "chat", "-m", path, "--mmproj", projector, "-n", 2, "--save", tmp_path / "chat"
    assert cli(*options, "--image", photo, "--max-image-tokens", 1120, input="a\n").exit_code == 0
    assert cli(*options, input="b\n").exit_code == 0
