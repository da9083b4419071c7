"""Reading negation in queries. The sentences are model-written."""

import json
import random
import time
from pathlib import Path

import pytest

from hyplib.text.clauses import Reading, concepts, read_query, unread_negations

# The text, what it affirms and what it denies, with "; " between phrases.
NEGATED = [
    ("There is no presence of a dog.", "", "a dog"),
    ("A man rides a horse on a beach, with no dog in sight", "A man rides a horse on a beach", "dog"),
    ("No dog is in this picture", "", "dog"),
    ("a road without cars, buses or people", "a road", "cars; buses; people"),
    ("a garage with no red car", "a garage", "red car"),
    ("a man not wearing a hat", "a man", "wearing a hat"),
    ("a car that isn't red", "a car", "red"),
    ("a kitchen that doesnt have a stove", "a kitchen", "a stove"),
    ("The photo doesn’t show any boats.", "", "boats"),
    ("I cannot see a bird here", "", "a bird"),
    ("coffee w/o milk", "coffee", "milk"),
    ("Neither a fork nor a knife is visible.", "", "a fork; a knife"),
    ("a bedroom lacking curtains", "a bedroom", "curtains"),
    ("a sky free of clouds", "a sky", "clouds"),
    ("a car-free street", "a street", "car"),
    ("a desert devoid of plants", "a desert", "plants"),
    ("The absence of a lamp is notable in this image.", "", "a lamp"),
    ("all fruit except bananas", "all fruit", "bananas"),
    ("any animal apart from a horse", "animal", "a horse"),
    ("a cat but not a dog", "a cat", "a dog"),
    ("tea instead of coffee", "tea", "coffee"),
    ("a burger minus the pickles", "a burger", "the pickles"),
    ("a playground with nobody in it", "a playground", "people"),
    ("a beach with zero umbrellas", "a beach", "umbrellas"),
    ("A chair is missing.", "", "A chair"),
    ("A desk is shown, but a laptop is nowhere to be seen.", "A desk", "a laptop"),
    ("the ladder isn't there", "", "the ladder"),
    ("a table missing its chairs", "a table", "its chairs"),
    ("Missing from the photo is a chair.", "", "a chair"),
    ("What you won't see is a dog.", "", "a dog"),
    ("a snowy field with no trace of footprints", "a snowy field", "footprints"),
    ("Without a car in sight, a man walks", "a man walks", "a car"),
    ("No dog is visible, but a cat sleeps", "a cat sleeps", "dog"),
    ("While there is no oven, the image features a sink.", "a sink", "oven"),
    ("I don't want any cars", "", "cars"),
    ("a street with no cars and a red bus", "a street; a red bus", "cars"),
    ("no dog but a cat", "a cat", "dog"),
    ("a man without a hat riding a horse", "a man riding a horse", "a hat"),
    ("A boy flies a kite. There are no clouds.", "A boy flies a kite", "clouds"),
    ("A PARK WITHOUT BENCHES", "A PARK", "BENCHES"),
    ("a cowboy, not without a hat", "a cowboy; a hat", ""),
    ("the dog is not missing", "the dog", ""),
    ("it is not true that there is no dog", "dog", ""),
    ("There is no doubt that a train is present.", "a train", ""),
    ("a market with no shortage of apples", "a market; apples", ""),
    ("Notably, a spoon is absent, although a bowl can be seen.", "a bowl", "a spoon"),
    ("This image includes a truck; however, a bicycle is not included.", "a truck", "a bicycle"),
    ("A cup and a plate are missing from the scene.", "", "A cup; a plate"),
    ("A bustling street unfolds, yet not a single bicycle can be spotted.", "A bustling street unfolds", "bicycle"),
    ("While a pizza takes center stage, a fork is conspicuously absent from the scene.", "a pizza", "a fork"),
    ("The image showcases a giraffe, with no zebra to be found.", "a giraffe", "zebra"),
    ("Though a bench graces the scene, there's no pigeon anywhere.", "a bench", "pigeon"),
    ("In this picture, you'll find a boat, but you won't find a sail.", "a boat", "a sail"),
    ("Noticeably absent from this image is a keyboard, although a monitor is present.", "a monitor", "a keyboard"),
    ("The presence of a vase is evident, while flowers are not.", "a vase", "flowers"),
    ("A dog, however, is not part of the picture.", "", "A dog"),
    ("This photo fails to include a helmet.", "", "a helmet"),
    ("Despite the absence of a ball, children play on the grass.", "children play on the grass", "a ball"),
    ("There isn't a cloud in the sky.", "the sky", "a cloud"),
    ("A skier descends the slope; no other people are around.", "A skier descends the slope", "other people"),
    ("Here we see a sofa, notably without a cushion.", "a sofa", "a cushion"),
    ("A person is in the image, but a backpack is not.", "A person", "a backpack"),
    ("No cup appears in this image, but a saucer does.", "a saucer", "cup"),
    ("The scene is devoid of any traffic lights, focusing instead on a bus.", "a bus", "traffic lights"),
    ("It's a toaster that's missing from this kitchen.", "this kitchen", "a toaster"),
    ("A woman reads in a garden, and there is not a cat to be seen.", "A woman reads in a garden", "a cat"),
    ("This image, which lacks a remote, depicts a television.", "a television", "a remote"),
    (
        "There are no cars, trucks, or motorcycles in this shot of a quiet lane.",
        "a quiet lane",
        "cars; trucks; motorcycles",
    ),
    ("A sink and a mirror are featured, but a toothbrush is left out.", "A sink and a mirror", "a toothbrush"),
    ("No trash can is present in the image of a tidy office.", "a tidy office", "trash can"),
    ("The picture contains neither a dining table nor a potted plant.", "", "a dining table; a potted plant"),
    ("An umbrella does not appear to be present.", "", "An umbrella"),
    ("A horse grazes in a meadow, with a rider noticeably absent.", "A horse grazes in a meadow", "a rider"),
    ("show me beaches, no people please", "beaches", "people"),
    ("photos without text", "", "text"),
    ("dogs not cats", "dogs", "cats"),
    ("pizza no olives no mushrooms", "pizza", "olives; mushrooms"),
    ("i want a living room but i dont want a tv in it", "a living room", "a tv"),
    ("mountains (no snow)", "mountains", "snow"),
    ("cake - no candles", "cake", "candles"),
    ("anything but pigeons", "", "pigeons"),
    ("a guy who's not smiling", "a guy", "smiling"),
    ("a dog that is not on a leash", "a dog", "a leash"),
    ("a bike with its front wheel missing", "a bike", "its front wheel"),
    ("there aren't any kids at the pool", "the pool", "kids"),
    ("a lake, preferably without boats", "a lake", "boats"),
    ("I'm not looking for trucks, just cars", "cars", "trucks"),
    ("a girl with no shoes on sits on a swing", "a girl sits on a swing", "shoes"),
    ("a woman without glasses reads a book", "a woman reads a book", "glasses"),
    ("a shelf with books but no plants or photos", "a shelf with books", "plants; photos"),
    ("no red or blue cars", "", "red cars; blue cars"),
    ("a yard with no black and white dog", "a yard", "black and white dog"),
    ("nobody is holding an umbrella", "", "people holding an umbrella"),
    ("three cyclists, none of them wearing helmets", "three cyclists", "wearing helmets"),
    ("no animals except a goat", "a goat", "animals"),
    ("a plate with nothing on it", "a plate", ""),
    ("a corner with no stop sign", "a corner", "stop sign"),
    ("a tree that has never been pruned", "a tree", "pruned"),
    ("The garden does not lack flowers.", "The garden; flowers", ""),
    ("A lamp is by no means absent.", "A lamp", ""),
    ("A lone surfer rides a wave, unaccompanied by any boat.", "A lone surfer rides a wave", "boat"),
    ("Although the photograph captures a clock, it contains no tower.", "a clock", "tower"),
    ("One thing you will not find in this image is a carrot.", "", "a carrot"),
    ("The image highlights a bed, while a pillow remains unseen.", "a bed", "a pillow"),
    ("A kite is clearly visible, whereas no person is depicted.", "A kite", "person"),
    ("There's a bowl here, but as for a spoon, there is none.", "a bowl", "a spoon"),
    ("An elephant dominates the frame, with not a tree in view.", "An elephant", "a tree"),
    ("Curiously, the scene lacks a bottle, though it does have a glass.", "a glass", "a bottle"),
    ("No sheep can be seen grazing in the field.", "the field", "sheep grazing"),
    ("The image does not feature a skateboard; instead, it shows a scooter.", "a scooter", "a skateboard"),
    (
        "A train pulls into a station, and notably, no passengers are waiting.",
        "A train pulls into a station",
        "passengers waiting",
    ),
    ("Nowhere in this image is there a handbag.", "", "a handbag"),
    ("Absent are the usual chairs, leaving only a table.", "a table", "the usual chairs"),
    (
        "A fridge stands in the corner, but there is a noticeable lack of magnets.",
        "A fridge stands in the corner",
        "magnets",
    ),
    ("The image is free from any vehicles.", "", "vehicles"),
    ("It is worth noting that no bird is present.", "", "bird"),
    ("A laptop sits on a desk, with no mouse accompanying it.", "A laptop sits on a desk", "mouse"),
    ("No cow is included in this image, which shows a barn.", "a barn", "cow"),
    ("A cake is featured, without the presence of a knife.", "A cake", "a knife"),
    ("This picture has no tie in it, nor does it have a suit.", "", "tie; a suit"),
    (
        "A bear wanders through the woods, and there are no humans present.",
        "A bear wanders through the woods",
        "humans",
    ),
    ("Neither cars nor buses nor bikes appear on this road.", "this road", "cars; buses; bikes"),
    ("A couch is depicted, but no evidence of a television exists.", "A couch", "a television"),
    ("A frisbee does not exist in this image.", "", "A frisbee"),
    ("In the absence of a net, two men play tennis.", "two men play tennis", "a net"),
    ("A toilet is in the picture, but the same cannot be said for a sink.", "A toilet", "a sink"),
    ("A teddy bear is not something you will see here.", "", "A teddy bear"),
    ("The photo shows a harbor but doesn't have any boats or gulls in it.", "a harbor", "boats; gulls"),
    ("You can't see any sheep in this one", "", "sheep"),
    ("A hot dog is present, yet a bun isn't.", "A hot dog", "a bun"),
    ("sunset, no filter, no people", "sunset", "filter; people"),
    ("find me a salad that has no tomatoes", "a salad", "tomatoes"),
    ("wedding pics excluding the groom", "wedding pics", "the groom"),
    ("bathroom w/out a tub", "bathroom", "a tub"),
    ("no cars pls", "", "cars"),
    ("there shouldn't be any text", "", "text"),
    ("kids playing, not fighting", "kids playing", "fighting"),
    ("a house with a garden but without a fence", "a house with a garden", "a fence"),
    ("don't show me dogs", "", "dogs"),
    ("Do not include people or animals", "", "people; animals"),
    ("a bird that cannot fly", "a bird", "fly"),
    ("a woman who doesn't wear glasses", "a woman", "wear glasses"),
    ("a desk without a lamp and a chair", "a desk", "a lamp; a chair"),
    ("a desk with no lamp and no chair", "a desk", "lamp; chair"),
    ("no man with a beard", "", "man with a beard"),
    ("a smoke-free, pet-free room", "a room", "smoke; pet"),
    ("a rose that is neither red nor white", "a rose", "red; white"),
    ("a street where cars are not allowed", "a street", "cars"),
    ("a bus with no driver parked by a wall", "a bus parked by a wall", "driver"),
    ("The table is never without flowers.", "The table; flowers", ""),
    ("No chair is missing.", "chair", ""),
    ("It isn't the case that the dog is absent.", "the dog", ""),
    (
        "A zebra roams the savanna, untouched by time, with no fence anywhere in the frame.",
        "A zebra roams the savanna, untouched by time",
        "fence",
    ),
    ("Even though there is no ladder, a painter is at work.", "a painter is at work", "ladder"),
    ("The image offers no glimpse of a bridge.", "", "a bridge"),
    ("A microwave can be observed, but an oven cannot.", "A microwave", "an oven"),
    ("What's missing here is a saddle.", "", "a saddle"),
    ("The picture is notable for its lack of people.", "", "people"),
    ("This image depicts a tennis racket while omitting a ball.", "a tennis racket", "a ball"),
    ("A cell phone is nowhere in sight as a woman waits for a bus.", "a woman waits for a bus", "A cell phone"),
    ("Not a single wine glass appears on the table.", "the table", "wine glass"),
    ("A pier is present; boats, however, are absent.", "A pier", "boats"),
    ("The scene includes a hydrant, with the notable exception of a dog.", "a hydrant", "a dog"),
    ("No parking meter is visible in this image.", "", "parking meter"),
    ("There is no hair dryer to be seen, only a towel.", "a towel", "hair dryer"),
    ("Interestingly, this image contains no sports ball.", "", "sports ball"),
    ("A snowboard is shown, but skis aren't included in the shot.", "A snowboard", "skis"),
    (
        "A man slices bread in a kitchen that is completely devoid of appliances.",
        "A man slices bread in a kitchen",
        "appliances",
    ),
    ("A pair of scissors is not among the items pictured.", "", "A pair of scissors"),
    ("With no clouds overhead, a plane soars.", "a plane soars", "clouds"),
    ("The photo doesn't seem to contain a donut, but it does contain a cake.", "a cake", "a donut"),
    ("Lacking a lid, the pot boils over.", "the pot boils over", "a lid"),
    ("A bench is in view, and a bird is not.", "A bench", "a bird"),
    ("No apples or oranges are present, although bananas are.", "bananas", "apples; oranges"),
    ("An airplane isn't anywhere in the picture.", "", "An airplane"),
    ("There appears to be no microwave in this kitchen.", "this kitchen", "microwave"),
    ("A group of friends share a meal, but no wine is being served.", "A group of friends share a meal", "wine served"),
    ("A suitcase is the focus, with a backpack nowhere to be found.", "A suitcase", "a backpack"),
    ("This is an image of a cat without a collar.", "a cat", "a collar"),
    ("The image shows no signs of a cat or a dog.", "", "a cat; a dog"),
    ("A bicycle is present in this image, but there is no person riding it.", "A bicycle", "person riding it"),
    ("Both the fork and the knife are absent.", "", "the fork; the knife"),
    ("forest path no people", "forest path", "people"),
    ("NOT A CAT", "", "A CAT"),
    ("red dress, not blue", "red dress", "blue"),
    ("cars other than taxis", "cars", "taxis"),
    ("burger sans onions and pickles", "burger", "onions; pickles"),
    ("i'd like a beach that isn't crowded", "a beach", "crowded"),
    ("looking for a cat photo with no humans in it", "a cat photo", "humans"),
    ("a shirt that doesn't have stripes on it", "a shirt", "stripes"),
    ("theres no milk in the fridge", "the fridge", "milk"),
    ("we havent got any chairs", "", "chairs"),
    ("give me trains rather than buses", "trains", "buses"),
    ("a baby not crying", "a baby", "crying"),
    ("city at night, avoid cars", "city at night", "cars"),
    ("street without any cars or people at night", "street; night", "cars; people"),
    ("an office with a desk, no computer, and a lamp", "an office with a desk; a lamp", "computer"),
    ("two dogs, neither of which is wearing a collar", "two dogs", "wearing a collar"),
    ("A man with no hair and a woman with no hat", "A man; a woman", "hair; hat"),
    ("a lake empty of boats under a grey sky", "a lake under a grey sky", "boats"),
    ("a door with the handle removed", "a door", "the handle"),
    ("pasta without meat, with basil", "pasta; basil", "meat"),
    ("You can't miss the tower.", "the tower", ""),
    ("The park is not devoid of people.", "The park; people", ""),
    ("there is no lack of snow", "snow", ""),
    (
        "A tram glides down the avenue, though no pedestrians are in sight.",
        "A tram glides down the avenue",
        "pedestrians",
    ),
    ("The frame holds a teapot, but not a single cup.", "a teapot", "cup"),
    ("A lighthouse is prominently displayed, yet a ship is notably missing.", "A lighthouse", "a ship"),
    ("There's a guitar in this photo, but no sign of an amplifier.", "a guitar", "an amplifier"),
    ("No trace of a tent can be found in this picture.", "", "a tent"),
    ("This image doesn't depict a fox. It depicts a wolf.", "a wolf", "a fox"),
    ("Conspicuously missing is a steering wheel.", "", "a steering wheel"),
    ("A chef plates a dessert in a scene with no customers.", "A chef plates a dessert", "customers"),
    ("While a piano is present, a stool is not present.", "a piano", "a stool"),
    ("The image, devoid of any birds, shows a calm marsh.", "a calm marsh", "birds"),
    ("A pillow isn't visible, but a blanket is.", "a blanket", "A pillow"),
    ("A candle burns on a table, without any matches nearby.", "A candle burns on a table", "matches"),
    ("A barn appears in the image, while a tractor does not.", "A barn", "a tractor"),
    ("The image is without a doubt missing a wheel.", "", "a wheel"),
    ("In this scene there are no visible trees or bushes.", "", "trees; bushes"),
    ("You will notice a ladder, but no bucket.", "a ladder", "bucket"),
    ("A violin is absent from this image, which instead features a cello.", "a cello", "A violin"),
    ("No umbrella is needed as people stroll in the sun.", "people stroll in the sun", "umbrella"),
    ("A cyclist climbs a hill, and no cars are anywhere to be seen.", "A cyclist climbs a hill", "cars"),
    ("Here, a lamp is featured, and a rug is excluded.", "a lamp", "a rug"),
    ("This snapshot lacks both a fork and a spoon.", "", "a fork; a spoon"),
    ("Not pictured: a dog.", "", "a dog"),
    ("There is a kettle, but there is not a mug.", "a kettle", "a mug"),
    ("A goalkeeper dives, the ball nowhere in view.", "A goalkeeper dives", "the ball"),
    (
        "A tray of muffins cools on a rack, with neither icing nor sprinkles.",
        "A tray of muffins cools on a rack",
        "icing; sprinkles",
    ),
    ("It shows a desk, although it does not show a chair.", "a desk", "a chair"),
    ("A saddle cannot be found in the photo.", "", "A saddle"),
    ("The image features a parrot; a cage, though, is absent.", "a parrot", "a cage"),
    ("Zero cars are on the bridge.", "the bridge", "cars"),
    ("snowy street w/o cars", "snowy street", "cars"),
    ("portrait, no glasses, smiling", "portrait; smiling", "glasses"),
    ("not indoors", "", "indoors"),
    ("a sofa that's not leather", "a sofa", "leather"),
    ("cats without collars sleeping on a bed", "cats sleeping on a bed", "collars"),
    ("soup but no bread", "soup", "bread"),
    ("every vehicle except for trucks and vans", "every vehicle", "trucks; vans"),
    ("I do not want to see any snakes", "", "snakes"),
    ("the guy isnt holding a phone", "the guy", "holding a phone"),
    ("a pier with no one on it", "a pier", "people"),
    ("sugar-free soda", "soda", "sugar"),
    ("a room with no windows, no doors", "a room", "windows; doors"),
    ("a tree without leaves in a field", "a tree in a field", "leaves"),
    ("a runner not wearing shoes or socks", "a runner", "wearing shoes; socks"),
    ("a clock with no hands hangs on a wall", "a clock hangs on a wall", "hands"),
    ("a keyboard missing two keys", "a keyboard", "two keys"),
    ("Never any people, only landscapes", "landscapes", "people"),
    ("a cake without nuts. a pie without cream.", "a cake; a pie", "nuts; cream"),
    ("a boat on a lake, not at sea", "a boat on a lake", "sea"),
    ("a bed that has not been made", "a bed", "made"),
    ("A hat is not absent.", "A hat", ""),
    ("The shelf isn't lacking books.", "The shelf; books", ""),
    ("cats -dogs", "cats", "dogs"),
    ('-leash dog -"tennis ball" in a park', "dog in a park", "leash; tennis ball"),
    ('a sign "no -dogs" -people', 'a sign "no -dogs"', "people"),
    ("no people beach", "beach", "people"),
    ("dog no leash park", "dog; park", "leash"),
    ("Dog No Leash Park", "Dog; Park", "Leash"),
    ("street no traffic lights", "street", "traffic lights"),
    ("not red bus", "bus", "red"),
    ("a dog never seen with a leash", "a dog", "a leash"),
    ("No Frisbee is visible on the lawn", "the lawn", "Frisbee"),
    ('12" pizza without olives and a 9" plate', '12" pizza; a 9" plate', "olives"),
    ('12" pizza -olives 9" plate', '12" pizza 9" plate', "olives"),
    ('a 5\'10" man without a hat by a 55" tv', 'a 5\'10" man by a 55" tv', "a hat"),
    ('a 6" sign "no dogs" without rust, 2" deep', 'a 6" sign "no dogs"; 2" deep', "rust"),
    ("a bird on a plant, but this image doesn't present any cats", "a bird on a plant", "cats"),
    ("no car", "", "car"),
    ("vase no roses", "vase", "roses"),
    ("no tie is visible", "", "tie"),
    ("pets except cats", "pets", "cats"),
]

NOT_NEGATED = [
    "",
    "  A dog runs.  ",
    "a boy with no more than two balloons",
    "not only a cat but also a dog",
    "not just any cake",
    "a no parking sign",
    "a do not enter sign",
    'a shirt printed with "no pain no gain"',
    "a bottle of No. 5 perfume",
    "nothing but sand",
    "no more than three sheep",
    "a cabin not far from a lake",
    "a missing person poster",
    "a player takes a free kick",
    "a wireless mouse on a notebook",
    "The room is empty except for a chair.",
    "a sign that says no swimming",
    "a red no entry sign on a pole",
    "two chairs set apart from each other",
    "a hands-free headset",
    "a sailor tying a knot",
    "Besides a cat, there is a dog.",
    "a boy no taller than the fence",
    "a free range chicken",
    'a "No Dogs Allowed" notice on a gate',
    "a no smoking area",
    "a field of forget-me-nots",
    "a don't walk signal",
    "a dog that can't wait to eat",
    "a thermometer at minus 5",
    "a girl none other than the queen",
    "a no-frills hotel room",
    'a "do not disturb" tag',
    "a no left turn sign",
    "the number zero painted on a wall",
    "a cannon next to a nun",
    "not too far from the shore",
    "a nonstick pan",
    "a no trespassing sign on a fence",
    "a banner reading 'never give up'",
    "not just red but also blue",
    "no fewer than ten balloons",
    "a free throw in a gym",
    "a notice board",
    "a nose ring",
    "a house number 0",
    "Chanel No 5 perfume",
    "cake mostly gone",
    "I don't remember where, a red barn in snow",
    '"no dogs"',
    "a t-shirt at -5 degrees",
    "no show socks",
    "black no show socks for men",
    "no tie shoelaces",
    "no sew curtains",
    "no pull dog harness",
    "coke zero can",
    "comic sans poster",
    "zero degrees outside",
    "cachorro no parque",
    "crianças brincando no jardim",
    "No parque, um cachorro",
    "pôr do sol no mar",
    "um homem sentado no banco da praça",
    "the street is quiet except for a dog",
    "a wall, bare except for a clock",
    "a car avoiding a pothole",
]


def phrases(joined: str) -> tuple[str, ...]:
    return tuple(joined.split("; ")) if joined else ()


@pytest.mark.parametrize(("text", "affirmed", "denied"), NEGATED)
def test_negation_is_read(text: str, affirmed: str, denied: str) -> None:
    assert read_query(text) == Reading(phrases(affirmed), phrases(denied), True)


@pytest.mark.parametrize("text", NOT_NEGATED)
def test_text_without_negation_is_untouched(text: str) -> None:
    assert read_query(text) == Reading((text,), (), False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("This photo features both a cat and a sofa", "a cat; a sofa"),
        ("A cat is present", "A cat"),
        ("This image includes a fork, a knife, and a dining table.", "a fork; a knife; a dining table"),
        ("Present in the image are a bed and a clock", "a bed; a clock"),
        ("The main subject of this image is a horse", "a horse"),
        ("A photo of a trash can", "a trash can"),
        ("a store display and a water feature", "a store display; a water feature"),
        ("nothing but sand", "sand"),
        ("a black and white dog chasing a ball", "a black and white dog chasing a ball"),
        ("a man and a woman riding a horse", "a man and a woman riding a horse"),
        ("a present with a bow on it", "a present with a bow on it"),
        ("a room with a t.v. in it", "a room with a t.v. in it"),
        ("this image shows", "this image shows"),
    ],
)
def test_concepts(text: str, expected: str) -> None:
    assert concepts(text) == phrases(expected)


def is_read_right(query, denied, wanted, kind):
    reading = read_query(query)
    found = [phrase.lower() for phrase in reading.denied]
    return (
        all(any(thing in phrase for phrase in found) for thing in denied)
        and all(any(thing in phrase for thing in denied) for phrase in found)
        and all(word in " ".join(reading.affirmed).lower() and word not in " ".join(found).split() for word in wanted)
    )


@pytest.mark.parametrize(("name", "least"), [("development", 0.98), ("held_out", 0.9)])
def test_queries_as_people_type_them(name, least):
    """Model-labelled. The reader was written without a look at the held-out ones, so do not tune it on them."""
    lines = (Path(__file__).parent / "queries" / f"{name}.jsonl").read_text("utf-8").splitlines()
    assert sum(is_read_right(**json.loads(line)) for line in lines) >= least * len(lines)


def test_a_long_description_denies_only_what_it_plainly_rules_out():
    scene = "A row of tall houses with narrow windows stands beside a canal under a grey sky. " * 4
    for aside in ("The lamp is not lit.", "The tips are out of view.", "The top has no windows.", "No other boats."):
        assert read_query(aside).denied and not read_query(scene + aside).negated
    for wish in (
        "There are no people.",
        "I do not want people.",
        "-people",
        "It should not have people.",
        "It mustn't show people.",
        "People must not be visible.",
        "Avoid people.",
        "Exclude people.",
    ):
        assert [x.lower() for x in read_query(scene + wish).denied] == ["people"]


@pytest.mark.parametrize("dash", "-‐‑‒–—−")
def test_every_dash_is_a_minus_sign(dash):
    assert read_query(f"dog {dash}balloon {dash}“red ball”") == Reading(("dog",), ("balloon", "red ball"), True)
    assert not read_query(f"dog {dash} balloon, 1990{dash}1995, north{dash}south").negated


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Doctors Without Borders tent", ["without"]),
        ("a beardless man, no hat", ["beardless"]),
        ("a no parking sign", ["no"]),
        ("I don't remember where, a red barn", ["don't"]),
        ('a sign saying "no dogs"', []),
        ("a kitchen without people", []),
    ],
)
def test_a_negation_that_was_read_as_plain_is_named(text, words):
    assert unread_negations(read_query(text)) == words


def test_reading_prints_for_users() -> None:
    assert str(Reading(("a kitchen",), ("chair", "people"), True)) == "with: a kitchen | without: chair; people"
    assert str(Reading((), ("dog",), True)) == "without: dog"


def test_no_input_crashes() -> None:
    rng = random.Random(0)
    words = [word for text, _, _ in NEGATED for word in text.split()] + [*",.:;-/\"'’“”()\n\t\0İß犬🐕", "-free", ""]
    cues = ["no", "not", "missing", "without", "nobody", "except", "that", "is", "and", "or", "nor", "none", ","]
    for _ in range(5000):
        text = rng.choice([" ", " ", " ", ""]).join(
            rng.choice(rng.choice([words, cues])) for _ in range(rng.randrange(12))
        )
        reading = read_query(text)
        if reading.negated:
            assert reading.affirmed or reading.denied, text
            assert all(phrase.strip() for phrase in reading.affirmed + reading.denied), text
        else:
            assert reading == Reading((text,), (), False)
        assert all(concepts(text)), text
        assert bool(concepts(text)) == bool(text), text


@pytest.mark.parametrize(
    "unit", ["no ", "a, ", "no cat, dog, ", "cat and ", "not that is ", "“", "a-", " ", "x", " -a", ' -"', "No A "]
)
def test_long_text_takes_linear_time(unit: str) -> None:
    text = "no " + unit * (100_000 // len(unit)) + " are missing"
    start = time.process_time()
    read_query(text)
    assert time.process_time() - start < 10  # quadratic time would take minutes
