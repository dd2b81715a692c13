"""TFRecord files of tf.train.Example, with the feature names of TensorFlow's ImageNet."""
