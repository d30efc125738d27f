from sedna_like.text import TextClassifier


class Fault(TextClassifier):
    pretrained = "sentence-transformers/all-MiniLM-L6-v2"
    max_tokens = 64
