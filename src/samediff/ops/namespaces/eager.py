"""The namespaces that belong to no graph, and so compute at once on arrays."""

from samediff.core.dtypes import Array
from samediff.ops.namespaces.base import Base
from samediff.ops.namespaces.bitwise import Bitwise
from samediff.ops.namespaces.cnn import Convolutional
from samediff.ops.namespaces.image import Image
from samediff.ops.namespaces.linalg import LinearAlgebra
from samediff.ops.namespaces.loss import Loss
from samediff.ops.namespaces.math import Math
from samediff.ops.namespaces.nn import NeuralNetwork
from samediff.ops.namespaces.random import Random
from samediff.ops.namespaces.rnn import Recurrent

base = Base[Array]()
math = Math[Array]()
nn = NeuralNetwork[Array]()
cnn = Convolutional[Array]()
rnn = Recurrent[Array]()
loss = Loss[Array]()
image = Image[Array]()
linalg = LinearAlgebra[Array]()
random = Random[Array]()
bitwise = Bitwise[Array]()
