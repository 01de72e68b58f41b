"""The reference runs: their commands, and where their results are stored."""

from pathlib import Path

from gpt2block.tasks.ladder.ladders import LADDERS

ROOT = Path(__file__).resolve().parents[1]
PROFILES = ROOT / "profiles"
TUTORIAL = ROOT / "docs/guide/own-kernels.md"
WORKLOADS = {
    "prefill": "run.py impl=fused model=random vs=libs,eager,cuda,triton profile=nsys",
    **{name: f"run.py impl=fused model=random workload={name}" for name in ("short", "batch", "xl")},
    "decode": "run.py impl=fused model=random workload=decode vs=libs,hf,compile",
}
FP8 = {
    f"fp8_{name}": f"run.py impl=fused model=random workload={name} matmul=fp8" for name in ("prefill", "batch", "xl")
}
SIZES_135M, SIZES_8B = "width=576 kv_heads=3 inner=1536", "width=4096 heads=32 kv_heads=8 inner=14336"
LLAMA = {
    "llama": "run.py impl=fused workload=llama",
    "llama_8b": f"run.py impl=fused workload=llama {SIZES_8B}",
    "llama_135m_decode": f"run.py impl=fused workload=llama_decode {SIZES_135M}",
    "llama_decode": "run.py impl=fused workload=llama_decode",
    "llama_8b_decode": f"run.py impl=fused workload=llama_decode {SIZES_8B}",
}
INT4 = {f"int4_{name}": f"{LLAMA[name]} weights=int4" for name in ("llama", "llama_decode", "llama_8b_decode")}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PERPLEXITIES = {
    f"perplexity_{name}_{operand}": f"run.py task=verify layer=all seq=512 model={model} {key}={operand}"
    for name, model in (("gpt2", "openai-community/gpt2"), ("smollm2", SMOLLM2))
    for key, operand in (("matmul", "fp8"), ("weights", "int4"))
}
JUDGED = {"judge_cuda": "solution.cu", "judge_triton": "solution.py"}
EXPORT = "run.py task=export out=entries"
RUNS = {
    **WORKLOADS,
    **FP8,
    **LLAMA,
    **INT4,
    **PERPLEXITIES,
    "llama_serve": "run.py impl=fused workload=llama_serve",
    "pytorch": "run.py impl=fused model=random vs=hf,compile",
    "counters": "run.py impl=fused model=random vs=none profile=ncu",
    "tiles": "run.py impl=fused model=random launch=single vs=fused profile=tiles",
    "generate": "run.py task=generate impl=fused model=random seq=128 tokens=256",
    "generate_calls": "benchmarks/generate.py --model random",
    "generate_smollm2": f"benchmarks/generate.py --model {SMOLLM2} --most-shortfall 0.25",
    "operators": "-m benchmarks.operators",
    "operators_smollm2": f"-m benchmarks.operators --model {SMOLLM2}",
    "paged": "-m benchmarks.paged",
    "paged_sweep": "-m benchmarks.paged --sweep sweep.png",
    "int4": "-m benchmarks.int4",
    "int4_sweep": "-m benchmarks.int4 --sweep sweep.png",
    "masked": "benchmarks/masked.py",
    "decode_shapes": "benchmarks/masked.py --decode",
    "leetgpu": "run.py impl=fused model=random workload=leetgpu",
    **{name: f"run.py task=judge solution=entries/{file} seeds=20 vs=none" for name, file in JUDGED.items()},
    "tutorial": "run.py attention=mine/attention.py model=random 'vs=[{attention:mine/old.py},fused]'",
    "kernels": "benchmarks/tiles.py --chosen 1x1024x768 8x1024x768",
    "waits": "benchmarks/waits.py",
    "saves": "benchmarks/saves.py",
    **{f"ladder/{name}": f"run.py task=ladder ladder={name} model=random profile=ncu" for name in LADDERS},
    "ladder/layernorm": "run.py task=ladder ladder=layernorm model=random profile=ncu batch=64",  # too large for L2
}
PRINTED = "table.csv"  # what a script in benchmarks/ prints
# The profilers' own files hold paths and the environment.
KEPT = ("result.json", "generation.json", PRINTED, "timeline.png", "tiles.png", "sweep.png", "ladder.png", "ladder.csv")
