// The chart of who held a tier's blocks. Its bands are requests if they are few, and else ranks by size.
const LISTED_HOLDERS = 5;
const bandVariable = (band) => (data.ranks.length ? `rank-${band}` : `series-${band % 10}`);

// The named holders at one moment, from the bottom of the stack up.
function holdersAt(tier, at) {
  if (!data.ranks.length) return data.holders.map((row, band) => ({ row, band, blocks: tier.blocks[band][at] })).filter((each) => each.blocks);
  const flat = tier.largest[at];
  return Array.from({ length: flat.length / 2 }, (_, rank) => ({
    row: flat[2 * rank], blocks: flat[2 * rank + 1], band: data.ranks.findIndex(([, last]) => rank < last),
  }));
}

function addCache(target, tier, height) {
  // Each band is drawn from zero up to its running total, the tallest first, so that the lower ones cover it.
  let total = data.times.map(() => 0);
  const stacked = tier.blocks.map((blocks) => (total = total.map((sum, at) => sum + blocks[at])));
  const peak = Math.max(1, ...total);
  const top = tier.limit && tier.limit < 2.5 * peak ? Math.max(peak, tier.limit) : peak;
  const paths = uPlot.paths.stepped({ align: 1 });
  const series = stacked.map((_, band) => ({ fill: colour(bandVariable(band)), width: 0, paths, points: { show: false } }));

  function underMouse(plot) {
    const time = plot.posToVal(plot.cursor.left, "x"), level = plot.posToVal(plot.cursor.top, "y");
    const at = Math.max(0, data.times.findLastIndex((each) => each <= time)), holders = holdersAt(tier, at);
    let below = 0;
    const holder = holders.find((each) => (below += each.blocks) >= level);
    return { at, holders, holder, isOnRest: !holder && level <= total[at] };
  }

  function describe(time, plot) {
    const { at, holders, holder, isOnRest } = underMouse(plot);
    const largest = holders.toSorted((a, b) => b.blocks - a.blocks).slice(0, LISTED_HOLDERS);
    const lines = [...new Set([...largest, holder ?? largest[0]])].filter(Boolean).map((each) => (
      [`${rows.id[each.row] ?? "a request"}: ${count(each.blocks)}`, bandVariable(each.band), each === holder]
    ));
    if (isOnRest) {
      const others = tier.counts[at] - holders.length;
      lines.push([`${count(others)} smaller ${others === 1 ? "holder" : "holders"}: ${count(tier.blocks.at(-1)[at])}`, bandVariable(stacked.length - 1), true]);
    }
    if (tier.may_share && tier.limit && total[at] > tier.limit) lines.push(["That is more than the pool, since a shared block counts for each holder."]);
    return [[`${moment(time)}: ${count(total[at])} ${tier.name} blocks`], ...lines];
  }

  addPlot(target, [data.times, ...stacked.toReversed()], {
    height,
    series: series.reverse(),
    scale: { range: () => [0, top * 1.04] },
    axis: WHOLE_NUMBERS,
    afterDraw: (plot) => drawLimit(plot, tier.limit),
    rowAt: (plot) => underMouse(plot).holder?.row ?? -1,
    describe,
  });
}
