import quiesce_django
from django.contrib.auth.decorators import user_passes_test
from django.contrib.auth.views import LoginView
from django.db import transaction
from django.forms import modelform_factory
from django.http import HttpResponseBadRequest
from django.shortcuts import redirect, render
from django.urls import path
from django.views.decorators.http import require_POST

from quiesce import InvalidInput

from .models import Order

OrderForm = modelform_factory(Order, fields=["item", "cents"])
for_managers = user_passes_test(lambda user: user.is_staff)


@for_managers
def home(request):
    orders = Order.objects.prefetch_related("refund_set").order_by("-id")[:20]
    questions = quiesce_django.client().desk.pending()
    return render(request, "home.html", {"form": OrderForm(), "orders": orders, "questions": questions})


@require_POST
def place_order(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return HttpResponseBadRequest(form.errors.as_text(), content_type="text/plain")
    with transaction.atomic():  # both, or neither
        order = form.save()
        quiesce_django.emit("orders.placed", {"order": order.id})
    return redirect("/")


@require_POST
@for_managers
def answer(request, question):
    try:
        quiesce_django.client().desk.answer(question, "approve" in request.POST, by=request.user.username)
    except InvalidInput as error:  # another manager was quicker
        return HttpResponseBadRequest(str(error), content_type="text/plain")
    return redirect("/")


urlpatterns = [
    path("", home),
    path("orders", place_order),
    path("approvals/<question>", answer),
    path("login", LoginView.as_view(template_name="login.html")),
]
