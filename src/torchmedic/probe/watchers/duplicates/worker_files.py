"""The files through which a process and its loader workers tell each other of random generators."""

DRAWS_WANTED = "draws-wanted"  # while it exists, the process's new workers record their generators
DRAWS = "draws"  # what one worker has recorded; its parent reads and removes it
