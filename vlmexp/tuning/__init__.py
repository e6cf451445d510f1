"""What trains and how it is stored: the choice of weights, adapters, quantization, and the assembly of the model."""
