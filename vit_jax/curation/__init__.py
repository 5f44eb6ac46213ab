"""What features alone can say of a set of pictures: which are alike, and which look wrong."""
