"""The vocabulary of concepts, and units, names, typed values and sentences, whatever source they come from."""
