path: llava-hf/llava-1.5-7b-hf
