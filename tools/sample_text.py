"""The default text to validate and time with: prose, instructions, arithmetic, code and French."""

SAMPLE_TEXT = """\
The harbour at the mouth of the river silted up twice in three hundred years, and both times the town \
moved rather than dig it out. The first settlement stood on a gravel bank that is now two miles inland. \
Its church still has iron rings set in the north wall, where fishing boats were tied during spring tides. \
The second grew around a wooden pier, which burned in a dry summer and was rebuilt in stone at the \
expense of the wool merchants. When the railway arrived, most of the trade went elsewhere, and the \
warehouses were turned into workshops, then into schools, and finally into flats.

Tides are caused mainly by the Moon. Its gravity pulls a little harder on the side of the Earth that \
faces it than on the centre, and a little less on the far side, so the oceans are stretched into two \
bulges. Because the Earth turns beneath them, most coasts see two high tides a day, about twelve hours \
and twenty-five minutes apart. The Sun has the same effect at a little under half the strength. When the \
two are in line, at new moon and full moon, the range is greatest; when they are at right angles, it is \
smallest. The shape of the coast matters more than either: a bay that narrows like a funnel can raise a \
tide of one metre in the open sea to more than ten at its head.

"You said the ferry left at six," she said, putting down her bag.
"It did leave at six," he answered. "That is exactly the trouble."
They stood for a while and watched its lights grow smaller. The ticket office was closed, the cafe was \
stacking its chairs, and it had begun to rain in the slow, patient way that lasts all night.

To make a plain loaf, mix five hundred grams of flour with ten grams of salt and a teaspoon of dried \
yeast. Add three hundred and fifty millilitres of warm water and stir until no dry flour remains. Cover \
the bowl and leave it for two hours, folding the dough over itself every half hour. Shape it, let it rise \
once more, and bake it in a hot oven for forty minutes. It is done when the base sounds hollow.

A train leaves the station at 9:15 and travels 180 km at 72 km per hour. The journey takes 180 / 72 = \
2.5 hours, so it arrives at 11:45. If a second train leaves thirty minutes later and must arrive at the \
same time, it has 2 hours for the same distance and needs an average speed of 180 / 2 = 90 km per hour.

def merge(left, right):
    merged = []
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            merged.append(left[i])
            i += 1
        else:
            merged.append(right[j])
            j += 1
    return merged + left[i:] + right[j:]

The function above joins two sorted lists into one. Each comparison moves one item to the output, so the \
time is proportional to the total length. Splitting a list in half, sorting each half in the same way and \
merging the results gives an algorithm that never needs more than about n log n comparisons.

Le marché ouvre à sept heures, tous les jours sauf le lundi. Les pêcheurs arrivent les premiers, puis les \
maraîchers de la vallée, qui vendent des pommes, des poireaux et du fromage de chèvre. Vers midi, la place \
est lavée à grande eau et les terrasses des cafés reprennent leur place.

A contract needs an offer, an acceptance, and something of value given by each side. It does not usually \
need to be written down, although a written one is far easier to prove. If one party fails to do what was \
promised, the court will normally award a sum of money that puts the other in the position they would have \
been in had the promise been kept. It will only rarely order the work itself to be done, since that would \
require the court to supervise it.

Bees keep their hive at nearly the same temperature all year. In summer they carry in water and fan it \
with their wings until it evaporates. In winter they gather in a tight ball around the queen and shiver, \
taking turns on the cold outside of the cluster, and they live on the honey that they stored in the autumn.
"""
