"""The graph of each image's nearest neighbours, and diffusion over it (Zhou et al. 2004)."""

import math

import numpy as np
from scipy import sparse

from selfsight.utils.few_labels.embedding import CHUNK_IMAGES, Embedding
from selfsight.utils.log import log

NEIGHBOURS = 10
EXACT_UP_TO = 20_000  # images. More are searched in an inverted file, by fewer components.
SEARCHED_COMPONENTS, SEARCHED_LISTS, IMAGES_FOR_EACH_LIST = 128, 8, 40
NEGLECTED = 0.05  # of a diffusion's mass, what the steps that are left out would add


def neighbour_graph(embedding: Embedding) -> sparse.csr_array:
    """(N, N), symmetric. An edge weighs the cube of its cosine."""
    import faiss

    rows, width = np.flatnonzero(embedding.is_readable), embedding.vectors.shape[1]
    chunks = [rows[start : start + CHUNK_IMAGES] for start in range(0, len(rows), CHUNK_IMAGES)]
    index: faiss.Index = faiss.IndexFlatL2(width)
    if len(rows) > EXACT_UP_TO:
        lists = round(2 * math.sqrt(len(rows)))
        index = faiss.index_factory(width, f"PCA{min(SEARCHED_COMPONENTS, width)},IVF{lists},Flat")
        faiss.extract_index_ivf(index).nprobe = SEARCHED_LISTS
        index.train(embedding.directions(rows[:: max(len(rows) // (IMAGES_FOR_EACH_LIST * lists), 1)]))
    for chunk in chunks:
        index.add(embedding.directions(chunk))
    edges = []
    for chunk in chunks:
        log.debug("neighbours")
        distances, found = index.search(embedding.directions(chunk), NEIGHBOURS + 1)
        starts = np.broadcast_to(chunk[:, None], found.shape)
        is_edge = (found >= 0) & (rows[found] != starts)
        edges.append(((1 - distances[is_edge] / 2).clip(0) ** 3, starts[is_edge], rows[found[is_edge]]))
    weights, starts, ends = map(np.concatenate, zip(*edges, strict=True))
    graph = sparse.csr_array((weights, (starts, ends)), shape=(len(embedding.vectors),) * 2)
    return graph + graph.T


def normalised(graph: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
    """Among these rows alone, with each edge divided by the root of its two ends' degrees."""
    part = graph[rows][:, rows]
    scale = sparse.diags_array(part.sum(1).clip(1e-12) ** -0.5)
    return (scale @ part @ scale).tocsr()


def diffuse(graph: sparse.csr_array, sources: np.ndarray, alpha: float) -> np.ndarray:
    """(N, K) to (N, K). In each step an image takes the fraction `alpha` from its neighbours."""
    spread = sources
    for _ in range(math.ceil(math.log(NEGLECTED, alpha))):
        log.debug("spreading")
        spread = alpha * (graph @ spread) + (1 - alpha) * sources
    return spread
