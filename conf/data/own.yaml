# Give data.train.
train: null
