"""LeetGPU's GPT-2 block challenge: a judge for any entry, and the export of ours. See docs/guide/leetgpu.md."""
