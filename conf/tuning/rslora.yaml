lora: [language]
full: []
rslora: true
