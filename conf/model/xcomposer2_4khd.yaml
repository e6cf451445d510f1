path: internlm/internlm-xcomposer2-4khd-7b
