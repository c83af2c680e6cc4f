"""Notes what a few early batches held and drew, so that workers and ranks can be compared."""

WANTED = "draws-wanted"  # while this file exists, a process's new workers note their generators
DRAWS = "draws"  # each worker's note, which its parent takes in and removes
