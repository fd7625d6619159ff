// A worker: nodes with sizes, and edges, in; their places out. A large graph takes seconds.

import { Graph, layout } from "../vendor/dagre/dagre.esm.js";

/** A rank with more nodes than this would be a column that no zoom shows, so the ranks are folded. */
const TALLEST_RANK = 40;
const GAP = 14;
const RANK_GAP = 44;
const BLOCK_GAP = 140;
const ASPECT = 1.7;

onmessage = ({ data: { nodes, edges, down } }) => {
  const graph = new Graph({ multigraph: true });
  graph.setGraph({ rankdir: down ? "TB" : "LR", nodesep: 2 * GAP, ranksep: RANK_GAP, ranker: "tight-tree" });
  // Positions serve as names, since an id such as `constructor` is not safe as a key inside dagre.
  nodes.forEach((node, at) => graph.setNode(`n${at}`, node));
  edges.forEach((edge, at) => graph.setEdge(`n${edge.source}`, `n${edge.target}`, edge, `e${at}`));
  layout(graph);
  const [along, across] = down ? ["y", "x"] : ["x", "y"];
  const ordered = nodes.toSorted((a, b) => a[across] - b[across]);
  const ranks = [...Map.groupBy(ordered, (node) => node[along])]
    .sort(([a], [b]) => a - b)
    .map(([, rank]) => rank);
  const folded = ranks.some((rank) => rank.length > TALLEST_RANK);
  const { width, height } = folded ? fold(ranks, nodes) : graph.graph();
  postMessage({ nodes, edges, width, height, folded, down: down && !folded });
};

/** Each rank becomes a block of columns, in the order that dagre gave it. */
function fold(ranks, nodes) {
  const pitch = nodes[0].height + GAP;
  const area = nodes.reduce((sum, node) => sum + (node.width + GAP) * pitch, 0);
  const most = Math.ceil(Math.sqrt(area / ASPECT) / pitch) + TALLEST_RANK / 4;
  let left = 0;
  for (const rank of ranks) {
    const columns = Math.ceil(rank.length / most);
    const rows = Math.ceil(rank.length / columns);
    const step = rank.reduce((widest, node) => Math.max(widest, node.width), 0) + GAP;
    rank.forEach((node, at) => {
      node.x = left + (Math.floor(at / rows) + 0.5) * step;
      node.y = ((at % rows) + (most - rows + 1) / 2) * pitch;
    });
    left += columns * step + BLOCK_GAP;
  }
  return { width: left - BLOCK_GAP, height: most * pitch };
}
