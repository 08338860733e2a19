"""From traffic and a goal to the best fleets that hold it, each confirmed by replay."""
