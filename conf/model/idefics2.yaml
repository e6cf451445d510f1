path: HuggingFaceM4/idefics2-8b
