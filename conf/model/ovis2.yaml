# Ovis1.6 checkpoints load in the same way.
path: AIDC-AI/Ovis2-1B
