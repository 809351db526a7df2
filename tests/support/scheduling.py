import itertools

from swapper.scheduling import messages as m
from swapper.scheduling.eviction import Limits
from swapper.scheduling.scheduler import Scheduler


class Bench:
    """Drives a scheduler by hand. Assessments answer at once; actions come back as short words."""

    def __init__(self, *specs, **limits):
        self.scheduler = Scheduler(specs, Limits(**limits))
        self.now, self.numbers = 100.0, itertools.count(1)

    def tell(self, event):
        said = []
        for action in self.scheduler.handle(event, self.now):
            if isinstance(action, m.Assess):
                need = self.scheduler.models[action.model].spec.need
                said += self.tell(m.Assessed(action.model, need, self.scheduler.limits.budget))
            elif not isinstance(action, m.Prepare):
                subject = getattr(action, "request", action.model)
                said.append(f"{type(action).__name__.lower()} {subject}")
        return said

    def ask(self, model):
        return self.tell(m.Arrived(next(self.numbers), model))

    def loaded(self, model):
        return self.tell(m.Started(model))

    def done(self, request):
        return self.tell(m.Left(request, answered=True))

    def exited(self, model, failed=False):
        return self.tell(m.Exited(model, failed))

    def after(self, seconds):
        self.now += seconds
        return self.tell(m.TimePassed())

    def run(self, model, load=0.0, busy=False):
        """Load a model and answer one request on it."""
        assert self.ask(model) == [f"start {model}"]
        self.now += load
        (admitted,) = self.loaded(model)
        self.now += 1000
        return busy or self.done(int(admitted.split()[1]))
