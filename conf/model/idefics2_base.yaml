# It has no chat template and no row for the token that ends a turn. vlmexp supplies both, and trains the row.
path: HuggingFaceM4/idefics2-8b-base
