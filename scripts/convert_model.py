"""Converts a Hugging Face model with llama.cpp's converter. `make real-models` runs it."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file


def keep_pooler(folder: Path) -> None:
    """Rename BERT's pooler and classifier to the two layers of a head that the converter keeps.

    Under its own name the pooler is dropped, and the reranker then scores all texts alike.
    """
    path = folder / "model.safetensors"
    tensors = {}
    for name, tensor in load_file(path).items():
        name = name.replace("classifier.", "classifier.out_proj.")
        tensors[name.replace("bert.pooler.dense.", "classifier.dense.")] = tensor
    path.unlink()  # it links into Hugging Face's cache, which must not be changed
    save_file(tensors, path)


def limit_pictures(folder: Path, pixels: int) -> None:
    path = folder / "preprocessor_config.json"
    settings = json.loads(path.read_bytes()) | {"size": {"longest_edge": pixels}}
    path.unlink()  # it links into Hugging Face's cache, which must not be changed
    path.write_text(json.dumps(settings), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to CONVERTER.")
    parser.add_argument("converter", help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("output", type=Path)
    parser.add_argument("repo")
    parser.add_argument("--keep-pooler", action="store_true")
    parser.add_argument("--longest-edge", type=int, help="scale pictures to this many pixels")
    options, others = parser.parse_known_args()

    snapshot = snapshot_download(
        options.repo,
        allow_patterns=["*.json", "*.jinja", "*.txt", "*.model", "*.safetensors"],
        ignore_patterns=["[!1]*/*"],  # skip every subfolder except an embedder's 1_Pooling
    )
    work = options.output.with_suffix(".partial")
    shutil.rmtree(work, ignore_errors=True)  # what an interrupted run left
    folder = work / Path(options.repo).name  # the converter names the model after it
    folder.mkdir(parents=True)
    try:
        for file in Path(snapshot).iterdir():
            (folder / file.name).symlink_to(file)
        if options.keep_pooler:
            keep_pooler(folder)
        if options.longest_edge:
            limit_pictures(folder, options.longest_edge)
        converted = work / options.output.name
        command = [sys.executable, options.converter, folder, "--outfile", converted, *others]
        subprocess.run(command, check=True)
        converted.replace(options.output)
    finally:
        shutil.rmtree(work)


if __name__ == "__main__":
    main()
