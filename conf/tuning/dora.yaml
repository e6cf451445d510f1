lora: [language]
full: []
dora: true
