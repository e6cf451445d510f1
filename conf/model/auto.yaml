# Give model.path. A model that no family knows runs on the padded path.
path: null
