"""The embedding family's public ops. The modules register their own private ones."""

from serrate.embedding._ops.cache import *
from serrate.embedding._ops.codecs import *
from serrate.embedding._ops.index import *
from serrate.embedding._ops.int8 import *
from serrate.embedding._ops.lookup import *
from serrate.embedding._ops.served import *
from serrate.embedding._ops.uvm import *
from serrate.embedding._ops.zch import *
