"""Both ends of the line between the host's folder and the sandbox's volume.

The controller imports these modules, and also sends their source to the container, where they run
as the keeper. So both ends watch, read and write a tree in the same way. They may import only the
standard library and each other, by `from ... import`.
"""

# In the order in which they import each other.
MODULES = ("listing", "watch", "tree", "editor", "wire", "volume_tree", "keeper")
