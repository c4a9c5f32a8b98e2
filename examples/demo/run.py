"""Fine-tunes distilgpt2, saves in mid-epoch on 2 ranks, resumes on 3, and compares with an uninterrupted run."""

import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODEL = "distilbert/distilgpt2"
# Three ranks add the same gradients in another order than two, which moves the last digits.
TOLERANCE = 1e-4


def can_download_model() -> bool:
    from huggingface_hub import hf_hub_download

    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            hf_hub_download(MODEL, name)
    except Exception as error:
        print(f"{MODEL} cannot be downloaded ({type(error).__name__}). Using a small random GPT-2 instead.")
        return False
    return True


def lightning(ranks: int, *checkpoint: str) -> list[str]:
    return [sys.executable, str(HERE / "with_lightning.py"), str(ranks), *checkpoint]


def accelerate(ranks: int, *checkpoint: str) -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [str(Path(sys.executable).with_name("accelerate")), "launch", f"--config_file={HERE / 'accelerate.yaml'}"]
    options = [f"--num_processes={ranks}", f"--main_process_port={port}"]
    return [*launch, *options, str(HERE / "with_accelerate.py"), *checkpoint]


def run(command: list[str], folder: str, ranks: int, verb: str) -> tuple[dict[str, list], str]:
    """The job's losses and rows by step, and what its log says about its first save or load."""
    job = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    result, line = (
        re.search(r"RESULT (.*)", job.stdout),
        re.search(rf"sharded_ckpt: {verb} .*?: (.*)", job.stderr),
    )
    if job.returncode or result is None or line is None or json.loads(result[1])["world_size"] != ranks:
        sys.exit(f"{job.stdout}{job.stderr}\nThis job failed: {' '.join(command)}")
    return json.loads(result[1])["steps"], line[1]


def compare(title: str, launcher, checkpoint: str) -> bool:
    print(f"\n{title}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        whole, saved = run(launcher(2), folder, 2, "Saved")
        print(f"  saved   {saved}", flush=True)
        resumed, loaded = run(launcher(3, checkpoint), folder, 3, "Loaded")
        print(f"  loaded  {loaded}")
    print("  step   uninterrupted, 2 ranks   resumed, 3 ranks   rows trained on, before and after the resume")
    joined = whole | resumed
    for step, (loss, _) in whole.items():
        again = f"{resumed[step][0]:.6f}" if step in resumed else ""
        print(f"  {step:>4}   {loss:>22.6f}   {again:>16}   {sorted(joined[step][1])}")
    counts = Counter(row for _, rows in joined.values() for row in rows)
    total = sum(len(rows) for _, rows in whole.values())
    lost, repeated = total - len(counts), sum(count > 1 for count in counts.values())
    print(f"  of the epoch's {total} rows, {lost} were lost and {repeated} repeated")
    later = list(whole)[len(whole) // 2 :]
    is_close = all(math.isclose(resumed[step][0], whole[step][0], rel_tol=TOLERANCE) for step in resumed)
    return list(resumed) == later and is_close and not lost and not repeated


def main() -> None:
    os.environ.update(CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="true", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if not can_download_model():
        os.environ["DEMO_RANDOM_MODEL"] = "1"
    matched = [
        compare("Lightning plugin, FSDP2, on a shared disk", lightning, "lightning/step=3.ckpt"),
        compare("Accelerate config flag, DDP; on resuming, only rank 0 sees the files", accelerate, "accelerate"),
    ]
    if not all(matched):
        sys.exit("\nThe resumed rows or losses part from the uninterrupted ones.")
    print(f"\nThe resumed losses match the uninterrupted ones to within {TOLERANCE:g}.")


if __name__ == "__main__":
    main()
