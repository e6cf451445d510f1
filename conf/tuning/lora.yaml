lora: [language]
full: []
