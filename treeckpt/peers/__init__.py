"""Checkpoints on the nodes' own disks: where the copies go, who has them now, and how their bytes travel."""
