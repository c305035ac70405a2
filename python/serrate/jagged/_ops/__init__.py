"""The jagged ops. Every gradient is made of ops that have gradients, so any order works.

An op that returns offsets returns the objects that it was given, which only Python can do.
"""

from serrate.jagged._ops.bmm import *
from serrate.jagged._ops.convert import *
from serrate.jagged._ops.cuts import *
from serrate.jagged._ops.elementwise import *
from serrate.jagged._ops.fit import *
from serrate.jagged._ops.joins import *
from serrate.jagged._ops.matmul import *
from serrate.jagged._ops.mixed import *
from serrate.jagged._ops.offsets import *
from serrate.jagged._ops.pack import *
from serrate.jagged._ops.picks import *
from serrate.jagged._ops.reduce import *
from serrate.jagged._ops.select import *
from serrate.jagged._ops.softmax import *
