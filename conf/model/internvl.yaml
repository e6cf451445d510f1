path: OpenGVLab/InternVL3-1B-hf
