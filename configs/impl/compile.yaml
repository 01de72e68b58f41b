name: compile
summary: torch.compile
