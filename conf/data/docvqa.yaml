# vlmexp train data=docvqa
# The full set, some of whose rows have no image:
#   data.train=HuggingFaceM4/DocumentVQA data.val_split=validation data.columns.question=question data.on_fault=skip
train: nielsr/docvqa_1200_examples
val: ${data.train}
val_split: test
columns:
  question: query.en
  answer: answers
instruction: Answer briefly.
answer: random
require_image: true
