"""What the starter for attention gains with a paged cache, in any family. Each file follows that one."""
