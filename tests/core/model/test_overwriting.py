"""Whatever happens to a file once it is loaded, the model goes on with the weights that it read.

Each case runs in a child process, which SIGBUS would end.
"""

import shutil

import pytest

from pyllama.testing.models.projector import VISION_KINDS
from tests.core.support import run_python
from tests.models import write_lora, write_model, write_split

START = """
import faulthandler, os, shutil, sys, threading
from pathlib import Path
import numpy as np
import pyllama
from pyllama.testing import pause_in_decode
from tests.core.support import assert_close, fresh, noise
faulthandler.enable()
TEXT, paths = noise(20), [Path(each) for each in sys.argv[1:]]
def cut(path): os.truncate(path, 0)
def rewrite(path): path.write_bytes(bytes(path.stat().st_size))
"""


def survives(script, *paths):
    status, _, errors = run_python(START + script, *paths)
    assert status == 0, errors


@pytest.mark.parametrize("change", ["cut", "rewrite"])
@pytest.mark.parametrize("split", [False, True])
def test_overwriting_the_file_changes_no_running_or_later_decode(tmp_path, change, split):
    path = write_model(tmp_path / "model.gguf")
    script = f"""
model = pyllama.Model(paths[0])
expected, found = fresh(model, TEXT), []
decoder = threading.Thread(target=lambda: found.append(fresh(model, TEXT, n_threads=2)))
with pause_in_decode() as pause:
    decoder.start()
    pause.wait()
    for path in paths:
        {change}(path)
decoder.join()
assert_close(found[0], expected)
assert_close(fresh(model, TEXT), expected)
"""
    survives(script, *(write_split(path) if split else [path]))


def test_a_projector_an_adapter_and_a_draft_model_survive_overwriting(vision_paths, tmp_path):
    model, projector = (shutil.copy(path, tmp_path) for path in vision_paths[VISION_KINDS[0]])
    adapter = write_lora(tmp_path / "adapter.gguf", model)
    script = """
from tests.pictures import picture
model = pyllama.Model(paths[0], mmproj=paths[1])
settings = {"adapters": [pyllama.Adapter(model, paths[2])], "speculate": pyllama.Model(paths[3])}
def answer(prompt):
    with pyllama.Session(model, n_threads=1, **settings) as session:
        session.advance(prompt)
        return session.complete(8).result().tokens
def answers():
    return answer([pyllama.Image(picture(0)), "Hello"]), answer("Hello")
expected = answers()
for path in paths:
    cut(path)
assert answers() == expected
"""
    survives(script, model, projector, adapter, shutil.copy(model, tmp_path / "draft.gguf"))


def test_nothing_maps_the_source_of_quantize(tmp_path):
    script = """
from pyllama.core.model import quantize as module
source, target = paths
expected = pyllama.quantize(source, target, "q8_0").read_bytes()
class CutsTheSource:
    def __getattr__(self, name):
        if name == "pyllama_quantize":
            cut(source)
        return getattr(pyllama.raw.lib, name)
module.lib = CutsTheSource()
assert pyllama.quantize(source, target, "q8_0").read_bytes() == expected
assert source.stat().st_size == 0
"""
    survives(script, write_model(tmp_path / "model.gguf"), tmp_path / "small.gguf")


def test_a_file_that_is_cut_during_the_load_is_refused(tmp_path):
    script = """
try:
    pyllama.Model(paths[0], progress=lambda _: cut(paths[0]))
except pyllama.ModelLoadError:
    sys.exit()
sys.exit("it loaded")
"""
    survives(script, write_model(tmp_path / "model.gguf"))
