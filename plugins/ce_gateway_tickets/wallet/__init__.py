"""The buying half of the rail: how `ce-gateway pay` pays in tickets."""
