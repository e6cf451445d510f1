# Name fewer parts to freeze the others: tuning=full 'tuning.full=[connector,language]'
lora: []
full: [vision, connector, language]
