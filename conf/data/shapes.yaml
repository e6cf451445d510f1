# Coloured shapes that vlmexp draws itself: captions and questions on the same pictures, and questions on unseen ones.
train: [builtin:shape_captions, builtin:shapes]
val: builtin:unseen_shapes
caption_template: "<image>'s caption: "
