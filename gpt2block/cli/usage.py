"""The text of --help."""

from gpt2block.cli import groups
from gpt2block.cli.schema import Impl, Profile, Task, Workload
from gpt2block.job import Case


def usage(program: str) -> str:
    def listed(options: list[Impl] | list[Task] | list[Profile]) -> str:
        return "\n".join(f"    {option.name:13}{option.summary}" for option in options)

    impls = sorted(groups.options("impl", Impl), key=lambda impl: impl.variant)
    presets = groups.options("workload", Workload)
    cases = ((w, Case(w.batch, w.seq, w.causal, w.dtype, w.matmul or w.dtype, w.context, w.repack)) for w in presets)
    workloads = "\n".join(f"    {workload.name:13}{case.title(workload.width)}" for workload, case in cases)
    examples = {
        "": "the best block for this machine, against the libraries",
        "impl=fused gpu=h100 vs=all": "against every implementation",
        "impl=eager attention=cuda": "swap one stage, and see what the block gains",
        "task=new stage=attention lang=triton out=mine": "a kernel of your own to start from",
        "attention=mine/attention.py": "verify it, and see what the block gains",
        "-m impl=eager,cuda seq=128,1000": "sweep every combination",
        "impl=fused vs=eager profile=nsys": "every kernel under its stage, and a report",
        "workload=decode batch=8": "one new token a row, behind a cache",
        "task=verify layer=all": "every block, the logits and the perplexity",
        "task=ablate impl=cuda": "what each stage buys the block",
        "task=report runs=old,new": "faster, slower or no change",
        "gpu=cpu impl=triton seq=33 task=verify": "check Triton kernels without a GPU",
    }
    shown = "\n".join(f"  # {effect}\n  {program} {arguments}".rstrip() for arguments, effect in examples.items())
    return f"""\
Verifies a GPT-2 block against Hugging Face, and times it.

Usage: {program} [-m] [key=value ...]

{shown}

What runs
  impl           default: fused from sm_80 up, else eager
{listed(impls)}
  layernorm qkv attention proj mlp    an impl, or your .py or .cu file, for that stage
  block          your .py or .cu file for the whole block
  params.STAGE.NAME    a kernel's tunable
  launch         auto, chain, single: how fused launches
  vs             none, all, impls and overrides: 'vs=[libs,{{mlp:eager}}]'

On what
  gpu            {", ".join(groups.names("gpu"))}
  workload       default: prefill
{workloads}
  batch seq causal     override the workload
  context        how many cached positions come before the seq new tokens; 0 for no cache
  dtype matmul   storage: bf16, fp16, fp32. Operands: with fp32, also tf32 or fp16
  model layer    auto, random, a hub name, a folder or a weights file; which block, or all for task=verify
  width heads    the size of a random model

How
  task           default: bench
{listed(groups.options("task", Task))}
  profile        runs after the timing; default: none
{listed(groups.options("profile", Profile))}
  seed timeout   for random data; seconds before a kernel counts as hung
  sanitize       for task=verify: true also runs it under compute-sanitizer
  stage lang     for task=new: a stage, block or solve; triton, cuda or torch
  solution arch seeds  for task=judge: the file, the architecture to compile for, how many seeds
  prompt tokens  for task=generate: the text to continue, and by how many tokens
  ladder         for task=ladder: which one to climb
  out            a new folder for result.json; default: one under profiles/runs/
  runs           for task=report: runs or sweeps, separated by commas
  hydra/launcher       with -m: submitit_local or submitit_slurm, set up by hydra.launcher.NAME

Exit status: 0 correct, 1 a wrong result, 2 could not run."""
