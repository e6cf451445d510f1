# vlmexp train data=docvqa
# The full set, some of whose rows have no image:
#   data.train=HuggingFaceM4/DocumentVQA data.val_split=validation data.on_fault=skip
train: nielsr/docvqa_1200_examples
val_split: test
columns:
  question: query.en|question
instruction: Answer briefly.
answer: random
require_image: true
