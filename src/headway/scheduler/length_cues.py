"""Words that hint at the length of an answer, in the commonest languages of chat.

The lists and their priors come from a model's general knowledge, not from data. A prior is a
natural log, and is where the fit in `benchmarks/lengths` starts from.
"""

from typing import NamedTuple


class Cue(NamedTuple):
    prior: float
    phrases: str  # of one or two words. `^` ties one to the start of the message


CUES = {
    "brief": Cue(
        -0.45,
        "brief, short, shortly, concise, succinct, tldr, tl dr, one liner, breve, corto, corta, "
        "conciso, кратко, краткий, коротко, вкратце, kurz, kurze, briève, 简短, 简要, 简单, 簡潔",
    ),
    "bare": Cue(
        -0.8,
        "or no, or false, only answer, answer only, only output, output only, only reply, "
        "reply only, only respond, respond only, return only, only return, nothing else, "
        "no explanation, without explanation, not explain, t explain, just answer, "
        "multiple choice, o no, o falso, solo responde, или нет, oder nein, ou non, 只回答, 是否",
    ),
    "label": Cue(
        -0.4,
        "classify, sentiment, categorize, extract, clasifica, extrae, классифицируй, 分类, 提取",
    ),
    "thorough": Cue(
        0.35,
        "detail, depth, comprehensive, thorough, elaborate, extensive, exhaustive, a long, "
        "expand, detalle, profundidad, extenso, подробно, детально, ausführlich, détail, "
        "detalhe, 详细, 詳しく, ละเอียด",
    ),
    "document": Cue(
        0.5,
        "essay, article, story, blog, report, speech, chapter, screenplay, itinerary, proposal, "
        "tutorial, guide, curriculum, lesson, outline, dialogue, ensayo, artículo, cuento, relato, "
        "guion, guión, guía, itinerario, discurso, эссе, сочинение, статью, рассказ, сказку, "
        "сценарий, aufsatz, geschichte, histoire, 文章, 故事, 作文, 论文, 物語",
    ),
    "piece": Cue(
        0.25,
        "poem, song, lyrics, letter, email, poema, canción, carta, correo, стихотворение, стих, "
        "письмо, gedicht, poème, lettre, 诗, 邮件",
    ),
    "quip": Cue(
        -0.5,
        "joke, haiku, tweet, slogan, tagline, headline, riddle, limerick, a title, a name, pun, "
        "synonym, chiste, eslogan, adivinanza, sinónimo, анекдот, шутку, witz, blague, 笑话, 标题",
    ),
    "steps": Cue(
        0.35,
        "step, steps, plan, recipe, instructions, paso, pasos, receta, шаги, пошагово, план, "
        "рецепт, schritt, rezept, étapes, recette, receita, 步骤, 计划, 方案, 手順, ขั้นตอน",
    ),
    "how_to": Cue(
        0.35,
        "how to, how do, how can, how could, how would, how should, best way, cómo puedo, "
        "como puedo, cómo se, como se, cómo hacer, como hacer, cómo podría, como posso, com puc, "
        "^как, как сделать, как мне, как можно, ^як, wie kann, ^comment, 如何, 怎么, 怎样, 方法, "
        "อย่างไร, ยังไง, วิธี",
    ),
    "many": Cue(
        0.3,
        "list, ideas, tips, ways, some, examples, options, advice, suggest, recommend, strategy, "
        "factors, lista, consejos, formas, maneras, algunos, algunas, ejemplos, opciones, "
        "recomienda, sugerencias, cuáles, cuales, список, перечисли, какие, советы, посоветуй, "
        "способы, liste, tipps, welche, quels, quelles, quais, 哪些, 建议, 推荐, 列出, บ้าง",
    ),
    "compare": Cue(
        0.3,
        "compare, difference, versus, vs, pros, advantages, benefits, diferencia, ventajas, "
        "beneficios, разница, отличие, отличается, сравни, плюсы, unterschied, différence, 区别, "
        "比较, 違い, แตกต่าง",
    ),
    "explain": Cue(
        0.2,
        "explain, describe, discuss, analyze, history, about, explica, explícame, háblame, "
        "historia, analiza, объясни, расскажи, опиши, erkläre, explique, 解释, 介绍, 分析, 説明, "
        "อธิบาย",
    ),
    "why": Cue(0.1, "why, por qué, почему, зачем, warum, pourquoi, 为什么, なぜ, ทำไม"),
    "make": Cue(
        0.2,
        "write, create, generate, design, develop, build, draft, compose, escribe, escríbeme, "
        "crea, crear, redacta, genera, diseña, hazme, напиши, создай, составь, придумай, "
        "schreibe, erstelle, écris, escreva, escriu, 写, 设计, 書いて, เขียน",
    ),
    "code": Cue(
        0.3,
        "code, script, program, function, implement, python, java, javascript, rust, sql, html, "
        "css, react, api, app, bash, algorithm, código, codigo, función, код, скрипт, программу, "
        "функцию, 代码, 程序, コード",
    ),
    "fact": Cue(
        -0.45,
        "how many, how much, how old, how far, how tall, ^who, ^when, ^where, what year, "
        "what time, what day, capital, cuánto, cuanto, cuánta, cuanta, ^quién, ^quien, ^cuándo, "
        "^dónde, qué año, qué hora, сколько, ^кто, ^когда, ^где, каком году, столица, wie viele, "
        "^wer, ^wann, combien, ^qui, quantos, 多少, 是谁, 哪里, 首都, กี่, ใคร",
    ),
    "closed": Cue(
        -0.25,
        "^is, ^are, ^does, ^did, ^do, ^was, ^will, ^has, ^which, ^es, ^son, ^existe, ^hay, ли, "
        "^ist, ^est, 吗, ไหม",
    ),
    "sum": Cue(-0.2, "calculate, plus, minus, divided, calcula, посчитай, вычисли, 等于"),
    "summary": Cue(
        -0.2, "summary, resume, резюмируй, zusammenfassung, résume, 总结, 概括, 要約, สรุป"
    ),
    # The answer is about as long as the text that is given.
    "rework": Cue(
        -0.4,
        "translate, rewrite, rephrase, paraphrase, proofread, grammar, traduce, reescribe, "
        "corrige, переведи, перепиши, исправь, übersetze, traduis, 翻译, 改写, 翻訳, แปล",
    ),
    "thanks": Cue(
        -0.45,
        "thank, thx, bye, goodbye, gracias, adiós, спасибо, благодарю, дякую, danke, merci, "
        "obrigado, gràcies, grazie, 谢谢, ありがとう, ขอบคุณ",
    ),
    "greeting": Cue(
        -0.25,
        "^hi, ^hello, ^hey, good morning, ^hola, ^buenos, ^buenas, привет, здравствуйте, ^hallo, "
        "^bonjour, ^salut, ^olá, ^ciao, 你好, こんにちは, สวัสดี",
    ),
    "personal": Cue(
        -0.4,
        "are you, your name, favorite, favourite, do you, eres, estás, estas, te llamas, favorito, "
        "tienes, ты, тебя, bist du, es tu, 你是",
    ),
    "objection": Cue(
        -0.2,
        "wrong, incorrect, mistake, you sure, ^no, equivocado, seguro, неправильно, ошибка, ^нет",
    ),
}

# The tokens in one of each, for "in 50 words".
UNITS = {
    1.4: "word, words, palabra, слово, слов, слова, словах, словом, словами, wort, wörter, mots, "
    "mot, palavra, paraules",
    0.3: "characters, caracteres, символов, zeichen",
    28.0: "sentence, frase, oración, oraciones, предложение, satz, sätzen, phrase",
    14.0: "line, lines, línea, linea, строк, zeilen, lignes",
    100.0: "paragraph, párrafo, parrafo, абзац, absatz",
    550.0: "page, pages, página, страниц, seiten",
}
NUMBERS = {
    1: "one, single, 1, sola, solo, одно, одним, одном, einem, seule",
    2: "two, couple, dos, два, двух, zwei, deux",
    3: "three, few, tres, три, трех, трёх, drei, trois",
    4: "four, cuatro, четыре, vier",
    5: "five, cinco, пять, fünf, cinq",
    10: "ten, diez, десять, zehn, dix",
    20: "twenty, veinte",
    50: "fifty",
    100: "hundred, cien",
    1000: "thousand, mil",
}
