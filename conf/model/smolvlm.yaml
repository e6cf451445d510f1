path: HuggingFaceTB/SmolVLM-256M-Instruct
