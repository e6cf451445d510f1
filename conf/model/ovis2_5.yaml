path: AIDC-AI/Ovis2.5-2B
