"""The manual's lists against the code."""

import dataclasses
import fnmatch
import re
from pathlib import Path

from pyllama import Sampling
from pyllama.core import params
from pyllama.core.model.quantize import TYPES
from pyllama.raw import lib
from tests.core.sampling.llama_chain import IS_PINNED

ROOT = Path(__file__).parents[2]
# Not features: the core does the same by other means, or they only name or print something.
NOT_NEEDED = """
    get_model
    batch_* decode encode get_logits get_embeddings memory_seq_keep n_threads_batch detokenize
    chat_* model_chat_template vocab_* sampler_sample sampler_init_grammar sampler_chain_remove
    sampler_get_seed sampler_copy split_* backend_free log_get perf_* time_us version *_name
    *_from_str model_meta_key_str model_ftype model_rope_freq_scale_train model_n_* max_*
    supports_* print_system_info set_warmup n_rs_seq
"""


def matching(names, patterns):
    return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}


def test_the_raw_only_list_is_true_and_whole():
    page = (ROOT / "docs/limits.md").read_text("utf-8")
    listed = re.findall(r"`((?:llama|mtmd)_[\w*]+)`", page.split("## Raw only")[1])
    files = [*ROOT.glob("pyllama/core/**/*.py"), *ROOT.glob("llama_cpp_src/native/**/*.*")]
    files = [path for path in files if path.name != "raw_calls.h"]  # it only names functions
    code = re.sub(r"(//|# ).*", "", "\n".join(path.read_text("utf-8") for path in files))
    used = set(re.findall(r"\bllama_\w+", code))
    assert matching(used, listed) == set()

    if IS_PINNED:  # another version has other functions
        functions = {name for name in dir(lib) if callable(getattr(lib, name))}
        assert [pattern for pattern in listed if not matching(functions, [pattern])] == []
        unused = matching(functions, ["llama_*"]) - used
        excused = [f"llama_{pattern}" for pattern in NOT_NEEDED.split()]
        assert unused - matching(unused, [*listed, *excused]) == set()


def test_every_parameter_and_setting_is_in_the_manual():
    pages = "".join(
        (ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("settings", "models")
    )
    mentioned = re.findall(r"`([\w*]+)[`=]", pages)
    names = {*params.MODEL, *params.CONTEXT, *TYPES}
    names |= {field.name for field in dataclasses.fields(Sampling)}
    assert names - matching(names, set(mentioned) - {"*"}) == set()
