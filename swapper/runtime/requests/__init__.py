"""How a request comes by its model's turn and by a slot."""
