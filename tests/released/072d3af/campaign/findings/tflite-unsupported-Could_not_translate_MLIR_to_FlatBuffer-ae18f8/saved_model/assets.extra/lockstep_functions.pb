
0

f0*(
_construction_contextkEagerRuntime