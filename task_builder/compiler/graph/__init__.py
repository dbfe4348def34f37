"""The GraphDef toolkit, and every private TensorFlow name."""
