"""The forms that DATA comes in. Each gives images by reference, with their labels and parts."""
