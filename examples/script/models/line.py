class Model:
    def __init__(self):
        self.slope = self.offset = 0.0

    def step(self, points, lr):
        errors = [(self.slope * x + self.offset - y, x) for x, y in points]
        self.slope -= lr * sum(error * x for error, x in errors) / len(points)
        self.offset -= lr * sum(error for error, _ in errors) / len(points)
        return sum(error**2 for error, _ in errors) / len(points)
